name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # tests/upgrade runs the last release from git's history.
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint test

  release:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: write # The release and its files.
      packages: write # The image and the chart.
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      TAG: ${{ github.ref_name }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Name the image after the repository
        run: echo "IMAGE=${REGISTRY:?set this repository variable; see docs/contributing.md}/${GITHUB_REPOSITORY,,}" >>"$GITHUB_ENV"
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq podman qemu-user-static
      - run: make wheel chart image
      - name: Log in
        env:
          TOKEN: ${{ github.token }}
        run: |
          podman login --username "$GITHUB_ACTOR" --password-stdin "$REGISTRY" <<<"$TOKEN"
          helm registry login --username "$GITHUB_ACTOR" --password-stdin "$REGISTRY" <<<"$TOKEN"
      - run: make push-image push-chart github-release
        env:
          GH_TOKEN: ${{ github.token }}
