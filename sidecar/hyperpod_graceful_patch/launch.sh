# The entrypoint: becomes the parent of "$@", with the patch on PYTHONPATH. $0 is this file.
_hg_patch=${0%/*}
. "$_hg_patch/common.sh"

_hg_add_patch_to_pythonpath
_hg_find_dropped_variables

# Below another entrypoint or parent there is nothing to add.
[ -z "${HYPERPOD_GRACEFUL_ENTRYPOINT-}${HYPERPOD_GRACEFUL_RANK_SOCKET-}" ] || eval "exec $_hg_env \"\$@\""
case ${1##*/} in
  tini | tini-static) export TINI_SUBREAPER=1 ;; # Otherwise it warns that it is not PID 1.
esac

_hg_python=${HYPERPOD_GRACEFUL_PYTHON:-$(command -v python3 || command -v python)}
unset HYPERPOD_GRACEFUL_PYTHON
if [ -n "$_hg_python" ]; then
  set -- "$_hg_python" -I -S "$_hg_patch/parent/main.py" outside "$@"
else
  set -- /bin/sh "$_hg_patch/parent/no_python.sh" "$@"
fi
eval "exec $_hg_env \"\$@\""
