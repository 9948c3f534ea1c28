# The preStop hook of a training container with no command: the user's hook ("$@"), then the drain.
# The kubelet sends SIGTERM only afterwards, so it does not matter what PID 1 would make of it.
. "${0%/*}/common.sh"

_hg_status=0
[ $# -eq 0 ] || "$@" || _hg_status=$?

# As PID 1 the parent gets SIGTERM itself.
if _hg_parent_running && [ "$_hg_parent" -ne 1 ]; then
  _hg_running $$
  echo "$$ $_hg_start" >"$HYPERPOD_GRACEFUL_STATE/hook"
  kill "$_hg_parent"
  while _hg_parent_running; do sleep 0.05; done
fi
exit "$_hg_status"
