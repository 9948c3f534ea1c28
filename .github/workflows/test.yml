name: test
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        targets: [lint test-unit test-agent, test-kind]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # tests/compat runs code from the latest release
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: matrix.targets == 'test-kind'
        uses: helm/kind-action@v1
        with:
          install_only: true
      - run: make ${{ matrix.targets }}
