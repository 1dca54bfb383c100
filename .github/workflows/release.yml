name: release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yml

  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Check that the tag is the chart's version
        run: |
          grep -qx "version: ${GITHUB_REF_NAME#v}" deploy/chart/Chart.yaml ||
            { echo "::error::$GITHUB_REF_NAME is not the version in deploy/chart/Chart.yaml"; exit 1; }
      # buildah makes mounts.
      - name: Build
        run: >-
          docker run --rm --init --privileged
          --volume "$PWD:/nodeport" --workdir /nodeport
          --env GIT_CONFIG_PARAMETERS="'safe.directory=/nodeport'"
          rust:1.95-bookworm cargo xtask dist
          --image "ghcr.io/${GITHUB_REPOSITORY,,}"
          --download-url "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/dist
          if-no-files-found: error

  # The only job that may write, and it runs none of the project's code or its dependencies'.
  publish:
    needs: [test, build]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - name: Verify the checksums
        run: sha256sum --check --strict SHA256SUMS
      - name: Push the image and the chart
        run: |
          version=${GITHUB_REF_NAME#v} repository=ghcr.io/${GITHUB_REPOSITORY,,}
          skopeo login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          skopeo copy --all --digestfile "$RUNNER_TEMP/digest" \
            "oci-archive:nodeport-$version.oci.tar" "docker://$repository:$version"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm push "nodeport-$version.tgz" "oci://$repository/charts"
          cat >"$RUNNER_TEMP/notes" <<END
          Image: \`$repository:$version@$(cat "$RUNNER_TEMP/digest")\`

          Chart: \`oci://$repository/charts/nodeport\`
          END
      - name: Publish the files
        run: |
          flags=()
          [[ $GITHUB_REF_NAME != *-* ]] || flags=(--prerelease)
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes \
            --notes-file "$RUNNER_TEMP/notes" "${flags[@]}" ./*
