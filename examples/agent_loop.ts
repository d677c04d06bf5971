// A tool-calling loop in which a decider takes the steps that it is sure of. Node 22.18 or later runs it as it is.
//
// A decider picks a tool, but writes nothing. So a step that it accepts needs no model if the tool has no parameters,
// and otherwise a small model to write the arguments or the reply. Every other step goes to the strong model, as before.
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { parseArgs } from "node:util";

type Tool = { type: "function"; function: { name: string; parameters: { properties: object } } };
type Call = { id: string; type: "function"; function: { name: string; arguments: string } };
type Message = { role: string; content: string | null; tool_calls?: Call[] | null; tool_call_id?: string };
type Answer = { x_accept: true; choice: string } | { x_accept?: false; x_reason?: string };

const TOOLS: Tool[] = JSON.parse(readFileSync(new URL("tools.json", import.meta.url), "utf8"));
const MAX_STEPS = 10;
const DECIDER_TIMEOUT_MS = 2_000;
const MODEL_TIMEOUT_MS = 120_000;

const { values: options, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    turnout: { type: "string", default: "http://127.0.0.1:8000" },
    // The base URL of any API that is compatible with OpenAI's chat completions, and the names of two of its models.
    models: { type: "string", default: "http://127.0.0.1:8001/v1" },
    strong: { type: "string", default: "strong" },
    small: { type: "string", default: "small" },
  },
});

async function run(task: string): Promise<string | null> {
  const messages: Message[] = [{ role: "user", content: task }];
  for (let step = 0; step < MAX_STEPS; step++) {
    const [message, takenBy] = await nextMessage(messages);
    messages.push(message);
    const calls = message.tool_calls ?? [];
    console.log(`${calls.map((call) => call.function.name).join(", ") || "reply"}: ${takenBy}`);
    if (calls.length === 0) return message.content;
    for (const call of calls) {
      const result = runTool(call.function.name, JSON.parse(call.function.arguments));
      messages.push({ role: "tool", tool_call_id: call.id, content: result });
    }
  }
  throw new Error(`The agent has not finished after ${MAX_STEPS} steps.`);
}

/** The agent's next message, and who made it. */
async function nextMessage(messages: Message[]): Promise<[Message, string]> {
  const answer = await askDecider(messages);
  if (!answer.x_accept) {
    const reason = answer.x_reason ?? "not_calibrated";
    return [await askModel(options.strong, messages, TOOLS, "auto"), `strong model (${reason})`];
  }
  const name = answer.choice;
  if (name === "reply_to_user") {
    return [await askModel(options.small, messages, TOOLS, "none"), "decider, and the small model"];
  }
  const tool = TOOLS.find((tool) => tool.function.name === name)!;
  if (Object.keys(tool.function.parameters.properties).length > 0) {
    const forced = { type: "function", function: { name } };
    return [await askModel(options.small, messages, [tool], forced), "decider, and the small model"];
  }
  const id = `call_${randomUUID().replaceAll("-", "")}`;
  const call: Call = { id, type: "function", function: { name, arguments: "{}" } };
  return [{ role: "assistant", content: null, tool_calls: [call] }, "decider alone"];
}

/** The agent must go on without it, so any failure is one more reason to defer. */
async function askDecider(messages: Message[]): Promise<Answer> {
  const url = `${options.turnout}/v1/agent/step`;
  try {
    const reply = await post(url, { messages, tools: TOOLS }, process.env.TURNOUT_API_KEY, DECIDER_TIMEOUT_MS);
    return reply.answers.next_tool ?? { x_reason: "no answer: next_tool" };
  } catch (error) {
    return { x_accept: false, x_reason: `no answer: ${error}` };
  }
}

async function askModel(model: string, messages: Message[], tools: Tool[], choice: string | object): Promise<Message> {
  const body = { model, messages, tools, tool_choice: choice };
  const reply = await post(`${options.models}/chat/completions`, body, process.env.MODEL_API_KEY, MODEL_TIMEOUT_MS);
  return reply.choices[0].message;
}

async function post(url: string, body: object, key: string | undefined, timeoutMs: number): Promise<any> {
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const signal = AbortSignal.timeout(timeoutMs);
  const reply = await fetch(url, { method: "POST", headers, body: JSON.stringify(body), signal });
  if (!reply.ok) throw new Error(`HTTP ${reply.status} ${await reply.text()}`);
  return reply.json();
}

/** An imaginary shop with one order. A failure begins with "Error:", as it did in the traces. */
function runTool(name: string, args: { order?: number }): string {
  // Spaced as in the traces, since the decider has learned from that text.
  const order = '{"order": 4354, "item": "desk lamp", "total": 42, "status": "shipped"}';
  if (args.order !== undefined && args.order !== 4354) return "Error: no order has this number.";
  const results: Record<string, string> = {
    find_order: order,
    search_orders: order,
    track_parcel: "At the local depot.",
    refund_order: "Refund sent.",
    cancel_order: "Error: the order has already shipped.",
    hand_over: "A colleague has joined.",
  };
  return results[name] ?? "Error: there is no such tool.";
}

if (positionals.length !== 1) throw new Error('Give one task, as in: node agent_loop.ts "Where is my desk lamp?"');
console.log(await run(positionals[0]));
