"""An agent's run as messages, in the one shape that the importer and a live agent share."""
