# The preStop hook of a training container with no command: the user's hook ("$@"), then the drain.
# The kubelet sends SIGTERM only afterwards, so it does not matter what PID 1 would make of it.
. "${0%/*}/common.sh"

_hg_status=0
[ $# -eq 0 ] || "$@" || _hg_status=$?

# As PID 1 the agent gets SIGTERM itself.
if _hg_agent_running && [ "$_hg_agent" -ne 1 ]; then
  _hg_running $$
  echo "$$ $_hg_start" >"$HYPERPOD_GRACEFUL_STATE/hook"
  kill "$_hg_agent"
  while _hg_agent_running && [ ! -e "$HYPERPOD_GRACEFUL_STATE/result" ]; do sleep 0.05; done
fi
exit "$_hg_status"
