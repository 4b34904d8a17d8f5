name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: The tag is the program's version
        run: test "v$(cargo pkgid --package quorate | sed 's/.*[#@]//')" = "$GITHUB_REF_NAME"
      - run: sudo apt-get update && sudo apt-get install --yes gcc-aarch64-linux-gnu libc6-dev-arm64-cross
      - run: rustup update stable && scripts/release dist
      - uses: actions/upload-artifact@v4
        with:
          name: linux
          path: dist

  macos:
    needs: linux
    runs-on: macos-15
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          name: linux
          path: dist
      - run: rustup update stable && scripts/release dist
      - name: Draft the release
        run: gh release create --draft --verify-tag --generate-notes "$GITHUB_REF_NAME" dist/*
        env:
          GH_TOKEN: ${{ github.token }}
