# `make deploy`: builds and pushes the image, and installs the chart in the current kubectl context.
# Usage: deploy.sh IMAGE NAMESPACE [HELM_OPTION...]
set -eu
image=$1 namespace=$2
shift 2

fail() { echo "make deploy: $1" >&2 && exit 2; }
[ -n "$image" ] || fail "set IMAGE to a repository that you can push to and your nodes can pull from"
for tool in docker helm; do command -v $tool >/dev/null || fail "$tool is not on PATH"; done
case ${image##*/} in
  *@*) fail "IMAGE is about to be built, so it cannot have a digest" ;;
  *:*) repository=${image%:*} tag=${image##*:} ;;
  *) repository=$image tag=$(sed -n 's/^appVersion: //p' charts/hyperpod-graceful/Chart.yaml) ;;
esac

build() { docker "$@" --platform "$PLATFORM" ${BASE:+--build-arg "BASE=$BASE"} --tag "$repository:$tag" .; }

# The chart gets the image's digest, because nodes that hold an older image with that tag would keep it.
case $PLATFORM in
  *,*)
    # docker's own store holds one architecture for a tag, so buildx pushes them as it builds.
    metadata=$(mktemp)
    trap 'rm -f "$metadata"' EXIT
    build buildx build --push --metadata-file "$metadata" ||
      fail "the build for $PLATFORM failed. It needs a builder that can emulate each: see docs/guides/installing.md"
    digest=$(sed -n 's/.*"containerimage.digest": *"\([^"]*\)".*/\1/p' "$metadata")
    ;;
  *)
    build build
    docker push "$repository:$tag"
    digest=$(docker image inspect --format '{{range .RepoDigests}}{{println .}}{{end}}' "$repository:$tag" |
      grep -F "$repository@" | head -n 1)
    ;;
esac
helm upgrade --install hyperpod-graceful charts/hyperpod-graceful --namespace "$namespace" --create-namespace \
  --reset-then-reuse-values --wait \
  --set-string "image.repository=$repository,image.tag=$tag,image.digest=${digest#*@}" "$@"
