// The API view, drawn from the OpenAPI description.

import { $, call, make } from "./common.js";

function typeOf(schema) {
  if (schema.$ref) return schema.$ref.split("/").pop();
  if (schema.anyOf) return schema.anyOf.map(typeOf).join(" or ");
  return schema.items ? `list of ${typeOf(schema.items)}` : (schema.format ?? schema.type ?? "any");
}

const terms = (pairs) => make("dl", {}, ...pairs.flatMap(([term, text]) => [make("dt", {}, term), make("dd", {}, text)]));
const field = (name, schema, text) => [name, [typeOf(schema), text ?? schema.description].filter(Boolean).join(". ")];

export async function show() {
  const { paths, components } = await call("openapi.json");
  const routes = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, route]) => {
      const reply = route.responses[200].content?.["application/json"];
      return make(
        "article", { className: "card" },
        make("h3", {}, make("code", {}, `${method.toUpperCase()} ${path}`)),
        make("p", {}, route.description),
        terms([
          ...(route.parameters ?? []).map((p) => field(p.in === "query" ? `?${p.name}` : p.name, p.schema, p.description)),
          ...Object.keys(route.requestBody?.content ?? {}).map((type) => ["body", type]),
          ...(reply ? [field("reply", reply.schema)] : []),
          ...(route.security ? [["key", "Authorization: Bearer KEY, if the server has one"]] : []),
        ]),
      );
    }),
  );
  const schemas = Object.entries(components.schemas).map(([name, schema]) =>
    make(
      "article", { className: "card" },
      make("h3", {}, name),
      schema.description && make("p", {}, schema.description),
      terms(Object.entries(schema.properties ?? {}).map(([key, property]) => field(key, property))),
    ),
  );
  $("routes").replaceChildren(...routes);
  $("schemas").replaceChildren(...schemas);
}
