name: ci
on: [push, pull_request]
permissions:
  contents: read
env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: bash .ci/run
  speed:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: make compare BASE=${{ github.event.pull_request.base.sha }}
