# The entrypoint of an image with no Python 3.10 on its PATH, as before `conda activate`. The first Python
# that trains starts the parent. This script passes SIGTERM on to that parent, and its exit code back.
_hg_patch=${0%/parent/*}
. "$_hg_patch/common.sh"
_hg_find_dropped_variables
export HYPERPOD_GRACEFUL_ENTRYPOINT=$$
_hg_result=${HYPERPOD_GRACEFUL_STATE-}/result
rm -f "$_hg_result"

_hg_asked=
trap '_hg_asked=yes' TERM INT
# A shell gives a background command no standard input unless it is told to.
{ eval "exec $_hg_env \"\$@\"" <&9 9<&- & } 9<&0
_hg_child=$!
[ -n "$_hg_asked" ] || wait "$_hg_child"
_hg_status=$?

if [ -n "$_hg_asked" ] && _hg_parent_running; then
  kill "$_hg_parent"
  while _hg_running "$_hg_parent"; do sleep 0.05; done
fi
if { read -r _hg_status_of_parent <"$_hg_result"; } 2>/dev/null; then
  _hg_wait_for "$_hg_child" # The scripts' traps may still be running.
  exit "$_hg_status_of_parent"
fi
[ -n "$_hg_asked" ] || exit "$_hg_status"

# No Python has begun to train. Only a pod of the agent may then exit 0.
kill "$_hg_child" 2>/dev/null
_hg_wait_for "$_hg_child"
[ -z "${HYPERPOD_GRACEFUL_PARENT-}" ] && _hg_status=0 || _hg_status=143
_hg_detail="no training had started"
printf '{"v": 1, "outcome": "idle", "exit": %s, "seconds": 0.0, "detail": "%s", "cause": "SIGTERM"}' \
  "$_hg_status" "$_hg_detail" 2>/dev/null >"${HYPERPOD_GRACEFUL_RECORD:-/dev/null}"
echo "[hyperpod-graceful] outcome=idle exit=$_hg_status seconds=0.0 detail=\"$_hg_detail\""
exit "$_hg_status"
