"""From the spans and model calls that readers find, to whole episodes in which every result is beside its call."""
