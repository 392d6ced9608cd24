# Copy to .github/workflows/, and models.toml to the root of the repository.
name: Convert models

on: [push, pull_request]

permissions:
  contents: read

jobs:
  convert:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
          submodules: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install irconv from a submodule at tools/irconv
        run: pip install --constraint tools/irconv/constraints.txt "./tools/irconv[torch]"
      - name: Build and verify every model
        run: irconv batch models.toml --jobs 2 --summary results/summary.json --junit results/junit.xml
      - name: Keep the models and the summaries, also after a failure
        if: always()
        uses: actions/upload-artifact@v4
        with:
          name: models
          path: |
            built/
            results/
