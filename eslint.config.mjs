import js from "@eslint/js";

const EVERYWHERE = ["TextDecoder", "TextEncoder", "URL", "console", "fetch", "process"];
const IN_PAGES = [
  "AbortSignal",
  "Option",
  "Worker",
  "clearTimeout",
  "document",
  "getSelection",
  "matchMedia",
  "performance",
  "setTimeout",
];
const IN_WORKERS = ["MessageChannel", "postMessage", "self"];

function withGlobals(names) {
  return { globals: Object.fromEntries(names.map((name) => [name, "readonly"])) };
}

export default [
  js.configs.recommended,
  {
    languageOptions: withGlobals(EVERYWHERE),
    rules: { "no-control-regex": "off", "max-len": ["error", 130] },
  },
  {
    files: ["bison_jax/serving/*.js", "bison_jax/web/*.mjs", "**/page.mjs"],
    languageOptions: withGlobals(IN_PAGES),
  },
  { files: ["**/worker.mjs"], languageOptions: withGlobals(IN_WORKERS) },
];
