"""Claude Code's transcripts, with what the program itself writes into them."""

from agent_runs import import_records, labels_of

REJECTION = "The user doesn't want to proceed with this tool use. The tool use was rejected."


class Transcript(list):
    """Each event's parent is the one before it, unless another is given."""

    def add(self, kind, message=None, **fields):
        event = {"type": kind, "sessionId": "s", "uuid": f"u{len(self)}", "parentUuid": None}
        if self:
            event["parentUuid"] = self[-1]["uuid"]
        self.append(event | ({"message": {"role": kind} | message} if message else {}) | fields)
        return self[-1]["uuid"]

    def user(self, text, **fields):
        return self.add("user", {"content": text}, **fields)

    def says(self, text, model="claude", stop_reason=None, id=None, **fields):
        message = {"content": [{"type": "text", "text": text}], "model": model, "stop_reason": stop_reason, "id": id}
        return self.add("assistant", message, **fields)

    def calls(self, name, id=None, **fields):
        block = {"type": "tool_use", "id": name, "name": name, "input": {}}
        return self.add("assistant", {"content": [block], "stop_reason": "tool_use", "id": id}, **fields)

    def result(self, name, text="ok", is_error=False, **fields):
        block = {"type": "tool_result", "tool_use_id": name, "content": text, "is_error": is_error}
        return self.add("user", {"content": [block]}, **fields)

    def turn(self, prompt, tool, **fields):
        self.user(prompt, **fields)
        self.calls(tool)
        self.result(tool)
        return self.says(f"I used {tool}.")

    def command(self, name, arguments=""):
        self.user("<local-command-caveat>Caveat</local-command-caveat>", isMeta=True)
        self.user(f"<command-name>/{name}</command-name>\n<command-args>{arguments}</command-args>")


def test_turns_that_were_taken_back_are_neither_labels_nor_in_a_state(tmp_path):
    log = Transcript()
    log.turn("First try", "Glob")
    first_reply = log.turn("Look at it", "Read", parentUuid=None)
    log.turn("Delete it", "Bash")
    log.turn("Edit it", "Edit", parentUuid=first_reply)
    cases, summary = import_records(tmp_path, log)
    assert labels_of(cases, "next_tool") == ["Read", "reply_to_user", "Edit", "reply_to_user"]
    assert cases[-1].state["task"] == "Look at it" and "Delete" not in str(cases[-1].state)
    assert "going back to an earlier message: 4" in summary


def test_forks_that_are_not_rewinds_lose_nothing(tmp_path):
    log = Transcript()
    log.add("progress", isSidechain=False, data={"messages": [{"role": "user", "content": "A subagent's task"}]})
    log.user("Compare them")
    first_call = log.calls("Read", id="m1")
    second_call = log.calls("Grep", id="m1")
    log.result("Read", "No file", is_error=True, parentUuid=first_call)
    log.add("progress", parentUuid=second_call)
    log.result("Grep", "<tool_use_error>Sibling tool call errored</tool_use_error>", True, parentUuid=second_call)
    log.says("One is missing.")
    log.add("system", subtype="compact_boundary", parentUuid=None, logicalParentUuid="lost")
    log.user("This session is being continued", isCompactSummary=True)
    log.turn("Go on", "Edit")
    log.turn("And again", "Write", parentUuid="not in the file")
    cases, summary = import_records(tmp_path, [*log, *log[:3]])
    assert labels_of(cases, "call_works") == [False, True, True]
    assert labels_of(cases, "next_tool")[1::2] == ["reply_to_user"] * 3
    assert cases[-1].state["task"] == "Compare them" and "continued" not in str(cases[-1].state)
    assert "Skipped" not in summary


def test_a_rejected_call_is_no_label_and_no_error(tmp_path):
    log = Transcript()
    log.user("Tidy up")
    log.calls("Bash")
    log.result("Bash", REJECTION, is_error=True)
    log.user([{"type": "text", "text": "[Request interrupted by user for tool use]"}])
    log.turn("Only read it", "Read")
    cases, summary = import_records(tmp_path, log)
    assert cases[0].labels == {"next_tool": "Read", "call_works": True} and not cases[0].tags
    assert cases[0].state["steps"][1:] == [{"rejected": ""}, {"user": "Only read it"}]
    assert "where the user rejected the call: 1" in summary


def test_only_commands_that_the_model_answers_are_tasks(tmp_path):
    log = Transcript()
    log.command("model")
    log.user("<local-command-stdout>Set</local-command-stdout>")
    log.user("<bash-input>git pull</bash-input>")
    log.turn("<ide_opened_file>a.py</ide_opened_file>\n<system-reminder>x</system-reminder>\nFix the test", "Edit")
    log.command("clear")
    log.command("review", "12")
    log.turn("You are a reviewer", "Read", isMeta=True)
    cases, _ = import_records(tmp_path, log)
    assert [case.state["task"] for case in cases] == ["Fix the test"] * 2 + ["/review 12"] * 2
    assert cases[0].state["steps"] == cases[2].state["steps"] == []
    assert cases[0].group != cases[2].group


def test_only_a_whole_reply_of_the_models_is_a_reply(tmp_path):
    log = Transcript()
    log.user("Start")
    log.says("No response requested.", model="<synthetic>")
    log.user("Go")
    log.says("Let me see")
    log.user("[Request interrupted by user]")
    log.user("Go on")
    log.says("First I will")
    log.says("API Error: 500", model="<synthetic>", isApiErrorMessage=True)
    log.user("Again")
    log.says("Looking.", id="m", stop_reason="tool_use")
    log.calls("Read", id="m")
    log.result("Read")
    log.says('{"name": "Read", "arguments": {}}', stop_reason="end_turn")
    log.user("More")
    log.says("Now I will", stop_reason="tool_use")
    cases, summary = import_records(tmp_path, log)
    assert labels_of(cases, "next_tool") == ["Read", "reply_to_user"]
    assert "requested" not in str(cases[-1].state) and "API Error" not in str(cases[-1].state)
    assert "finished its reply: 3" in summary


def test_many_sessions_in_one_file_and_one_that_was_resumed(tmp_path):
    events = []
    for number in range(40):
        log = Transcript()
        log.turn(f"Task {number}", "Read")
        log.turn("Go on", "Edit")
        for index, event in enumerate(log):
            parent = event["parentUuid"] and f"{number}{event['parentUuid']}"
            session = f"{number} resumed" if index > 3 else str(number)
            events.append(event | {"uuid": f"{number}{event['uuid']}", "parentUuid": parent, "sessionId": session})
    cases, _ = import_records(tmp_path, events)
    assert [case.state["task"] for case in cases] == [f"Task {number}" for number in range(40) for _ in range(4)]
    assert cases[-1].imported_from.run == "39"
