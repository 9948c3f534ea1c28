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

docker build --platform "$PLATFORM" ${BASE:+--build-arg "BASE=$BASE"} --tag "$repository:$tag" .
docker push "$repository:$tag"
# By digest where docker knows it, or nodes that hold an older image of that tag would keep it.
digest=$(docker image inspect --format '{{range .RepoDigests}}{{println .}}{{end}}' "$repository:$tag" |
  grep -F "$repository@" | head -n 1)
helm upgrade --install hyperpod-graceful charts/hyperpod-graceful --namespace "$namespace" --create-namespace \
  --reset-then-reuse-values --wait \
  --set-string "image.repository=$repository,image.tag=$tag,image.digest=${digest#*@}" "$@"
