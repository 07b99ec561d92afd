import js from "@eslint/js";
import globals from "globals";

// It runs from the repository's root, for the dashboard too.
export default [
  js.configs.recommended,
  { files: ["benches/**"], languageOptions: { globals: globals.nodeBuiltin } },
  { files: ["src/**"], languageOptions: { globals: globals.browser } },
];
