// Sends a line of text and an image to the server at argv[2] through each JavaScript client, and prints the answers.
import { createGateway } from "@ai-sdk/gateway";
import { createTypeSafeAi } from "@ai-sdk/typesafe-ai";
import { TypeSafeClient, image, withAssets } from "@typesafe-ai/sdk";
import { experimental_decide as decide } from "ai";

const [url, text, base64] = process.argv.slice(2);
const bytes = new Uint8Array(Buffer.from(base64, "base64"));
const apiKey = "key";
const file = { type: "file", mediaType: "image/png", data: bytes };
const inPlace = [{ type: "text", text }, file];
const byName = [{ ...file, providerOptions: { typesafe: { reference: "photo" } } }, { type: "text", text: `${text}\nphoto` }];

const models = {
  provider: createTypeSafeAi({ baseURL: `${url}/v1`, apiKey }).decisionModel("jev-latest"),
  gateway: createGateway({ baseURL: `${url}/v4/ai`, apiKey }).decisionModel("typesafe-ai/jev"),
};
const ask = async (model, state) =>
  (await decide({ model, state, questions: { sure: { type: "boolean", instructions: "refund" } } })).answers.sure.probability;

const { answers } = await new TypeSafeClient({ baseURL: url, apiKey }).systemOne({
  state: withAssets`${text}\n${image(bytes)}`,
  questions: { sure: { type: "noul", instructions: "refund" } },
});
const results = { typesafe: answers.sure.noul };
for (const [name, model] of Object.entries(models)) {
  results[name] = await ask(model, inPlace);
  results[`${name}, by name`] = await ask(model, byName);
}
console.log(JSON.stringify(results));
