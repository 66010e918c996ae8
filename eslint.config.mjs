import js from "@eslint/js";

const names = ["TextDecoder", "TextEncoder", "URL", "console", "fetch", "process"];
export default [
  js.configs.recommended,
  {
    languageOptions: { globals: Object.fromEntries(names.map((name) => [name, "readonly"])) },
    rules: { "no-control-regex": "off", "max-len": ["error", 130] },
  },
];
