// Asks the server at argv[2] through each JavaScript client, and prints what each made of the replies.
import { createGateway } from "@ai-sdk/gateway";
import { createTypeSafeAi } from "@ai-sdk/typesafe-ai";
import { TypeSafeClient } from "@typesafe-ai/sdk";
import { experimental_decide as decide } from "ai";
// Each release of `ai` pins one of the gateway's client, and exports its `createGateway`.
import * as ai103 from "ai-with-gateway-4.0.103";
import * as ai107 from "ai-with-gateway-4.0.107";

const [url, state, asked] = process.argv.slice(2);
const questions = JSON.parse(asked);
const renamed = { ...questions, sure: { ...questions.sure, type: "boolean" } };

const clients = {
  typesafe: (apiKey) => new TypeSafeClient({ baseURL: url, apiKey }).systemOne({ state, questions }),
  provider: (apiKey) => {
    const model = createTypeSafeAi({ baseURL: `${url}/v1`, apiKey }).decisionModel("jev-latest");
    return decide({ model, state, questions: renamed });
  },
  gateway: (apiKey) => {
    const model = createGateway({ baseURL: `${url}/v4/ai`, apiKey }).decisionModel("typesafe-ai/jev");
    return decide({ model, state, questions: renamed });
  },
  "gateway 4.0.103": (apiKey) => {
    const model = ai103.createGateway({ baseURL: `${url}/v4/ai`, apiKey }).evaluationModel("typesafe-ai/jev");
    return ai103.experimental_evaluate({ model, state, questions: renamed });
  },
  "gateway 4.0.107": (apiKey) => {
    const model = ai107.createGateway({ baseURL: `${url}/v4/ai`, apiKey }).decisionModel("typesafe-ai/jev");
    return ai107.experimental_decide({ model, state, questions: renamed });
  },
};

const results = {};
for (const [name, ask] of Object.entries(clients)) {
  const { answers, providerMetadata } = await ask("key");
  const refusal = await ask("wrong").catch((error) => `${error.name}: ${error.message}`);
  results[name] = { answers, providerMetadata, refusal };
}
console.log(JSON.stringify(results));
