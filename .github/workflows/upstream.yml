name: Upstream

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  e2e:
    strategy:
      fail-fast: false
      matrix:
        minor: ["1.35", "1.36", "1.37", "1.38"]
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup update stable && sudo apt-get update && sudo apt-get install --yes debian-archive-keyring
      - name: Build, grow, recover and restore the newest patch
        env:
          MINOR: ${{ matrix.minor }}
        run: |
          version=$(curl --fail --silent --show-error --location "https://dl.k8s.io/release/stable-$MINOR.txt")
          sudo env "PATH=$PATH" "HOME=$HOME" cargo xtask e2e --kubernetes "${version#v}"
      - if: failure()
        run: sudo tar --create --gzip --file failures.tar.gz --directory /var/tmp/quorate-lab failures
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: failures-${{ matrix.minor }}-${{ matrix.runner }}
          path: failures.tar.gz
