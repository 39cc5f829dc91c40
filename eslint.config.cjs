// Lint rules for the dashboard's scripts. scripts/lint installs what this needs.
const js = require("@eslint/js");
const globals = require("globals");

module.exports = [
  js.configs.recommended,
  {
    languageOptions: { globals: globals.browser },
    rules: { eqeqeq: "error", "no-var": "error", "prefer-const": "error", "max-len": ["error", 120] },
  },
];
