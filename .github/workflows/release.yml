# A tag such as v0.2.0 gives a draft of a release, with the wheels that ./dev wheel builds.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      matrix:
        # The second is on the stable ABI, and serves every later version too.
        python: ["3.11", "3.12"]
    runs-on: ubuntu-latest
    # Debian 12, whose glibc decides the oldest systems on which the wheels install.
    container: python:${{ matrix.python }}-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: ./dev wheel python3
      - name: Try the wheel, and check that its version is the tag's
        run: |
          python3 -m venv /tmp/trial
          /tmp/trial/bin/pip install dist/*.whl
          /tmp/trial/bin/graphkiln test --cpu tests/cases/models
          version=$(/tmp/trial/bin/python -c 'import graphkiln; print(graphkiln.__version__)')
          [ "$GITHUB_REF_TYPE" != tag ] || [ "$GITHUB_REF_NAME" = "v$version" ]
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl

  release:
    if: github.ref_type == 'tag'
    needs: wheel
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --draft --verify-tag --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
