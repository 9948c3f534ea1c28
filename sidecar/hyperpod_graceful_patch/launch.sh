# The entrypoint: runs "$@" with the patch on PYTHONPATH. $0 is this file.
# A direct hyperpodrun replaces it, and with HYPERPOD_GRACEFUL_PARENT=always so does the command's parent.
# With "auto" the parent is its child. Around anything that may start an agent it stays, in these states:
#   waiting    the command runs; if it ends by itself, its exit code is ours
#   asked      SIGTERM or SIGINT has come ($_hg_asked), and has gone to the agent, or else to the command
#   following  the agent has written `result`: wait for the scripts' traps and `tee`, then exit with its code
# Files in $HYPERPOD_GRACEFUL_STATE, each with its writer:
#   agent      the patch     "PID START" of the patched agent, or of the parent once that is in charge
#   stock      the patch     the patch has stepped aside, so the agent runs as stock
#   result     the patch     "CODE SECONDS", then the pids of the scripts, then those of the output's readers
#   stop       the launcher  it was asked; an agent that starts later leaves at once
#   hook       prestop.sh    "PID START" of the hook, which waits for the drain
#   pod-going  the sidecar   the pod is terminating; the file's age counts towards the deadline
_hg_patch=${0%/*}
. "$_hg_patch/common.sh"

_hg_add_patch_to_pythonpath
_hg_find_dropped_variables

# Inside another entrypoint or parent there is nothing to add.
[ -z "${HYPERPOD_GRACEFUL_LAUNCHER-}${HYPERPOD_GRACEFUL_ADDED-}" ] || eval "exec $_hg_env \"\$@\""
# A container that was killed and restarted finds its predecessor's files.
[ -z "${HYPERPOD_GRACEFUL_STATE-}" ] ||
  (cd "$HYPERPOD_GRACEFUL_STATE" && rm -f agent result stop stock) 2>/dev/null
case ${1##*/} in
  hyperpodrun) eval "exec $_hg_env \"\$@\"" ;;
  tini | tini-static) export TINI_SUBREAPER=1 ;; # otherwise it warns that it is not PID 1
esac

_hg_temporary=
if [ ! -w "${HYPERPOD_GRACEFUL_STATE-}" ]; then
  _hg_temporary=$(mktemp -d) || eval "exec $_hg_env \"\$@\""
  export HYPERPOD_GRACEFUL_STATE="$_hg_temporary"
fi
_hg_state=$HYPERPOD_GRACEFUL_STATE

if [ -n "${HYPERPOD_GRACEFUL_PARENT-}" ]; then
  # With no Python here, the first one that the command runs starts the parent.
  _hg_python=${HYPERPOD_GRACEFUL_PYTHON:-$(command -v python3 || command -v python)}
  unset HYPERPOD_GRACEFUL_PYTHON
  [ -z "$_hg_python" ] || set -- "$_hg_python" -I -S "$_hg_patch/hosts/command/main.py" outside "$@"
  if [ "$HYPERPOD_GRACEFUL_PARENT" = always ]; then
    [ -z "$_hg_temporary" ] || export HYPERPOD_GRACEFUL_TEMPORARY="$_hg_temporary"
    eval "exec $_hg_env \"\$@\""
  fi
fi

_hg_running $$
export HYPERPOD_GRACEFUL_LAUNCHER="$$ $_hg_start"
# For scripts that overwrite PYTHONPATH. Not if the agent is missing: scripts test for it to install it.
if command -v hyperpodrun >/dev/null; then export PATH="$_hg_patch/bin:$PATH"; fi

# Prints the pids of everything that we started, directly or not.
_hg_descendants() {
  for _hg_file in $(grep -lsF "HYPERPOD_GRACEFUL_LAUNCHER=$HYPERPOD_GRACEFUL_LAUNCHER" /proc/[0-9]*/environ); do
    _hg_file=${_hg_file#/proc/}
    echo "${_hg_file%/*}"
  done
}

_hg_has() { grep -qsF "$3" "/proc/$1/$2"; }

# Prints the pids of those that are agents, or torchrun in an agent's place. A program that imports
# the agent is known by its libraries: it has loaded torch and the agent's web server, and is no worker.
_hg_trainers() {
  for _hg_pid in $(_hg_descendants); do
    tr '\0\n' '\n ' 2>/dev/null <"/proc/$_hg_pid/cmdline" | head -n 4 |
      grep -Eqx '([^ ]*/)?(hyperpodrun|torchrun)|hyperpod_elastic_agent\.run' ||
      { _hg_has "$_hg_pid" maps libtorch && _hg_has "$_hg_pid" maps uvloop &&
        ! _hg_has "$_hg_pid" environ TORCHELASTIC_RUN_ID=; } && echo "$_hg_pid"
  done
}

_hg_unregistered() { [ ! -e "$_hg_state/agent" ] && [ ! -e "$_hg_state/stock" ]; }

_hg_exit() {
  [ -z "$_hg_temporary" ] || rm -rf "$_hg_temporary"
  exit "$1"
}

# Ends whatever is left, as the end of a container would.
_hg_sweep() {
  set -- $(_hg_descendants)
  [ $# -eq 0 ] || { kill "$@" 2>/dev/null; _hg_while 1 _hg_any_running "$@"; }
}

# The agent has drained: wait for the scripts' traps, then for `tee`, and pass its exit code on.
_hg_follow_agent() {
  [ -e "$_hg_state/result" ] || return 0
  trap '' TERM INT
  { read -r _hg_code _hg_patience && read -r _hg_scripts && read -r _hg_readers; } <"$_hg_state/result"
  _hg_while "$_hg_patience" _hg_any_running $_hg_scripts
  _hg_while 1 _hg_any_running $_hg_readers
  [ $$ -eq 1 ] || _hg_sweep
  _hg_exit "$_hg_code"
}

_hg_on_signal() {
  _hg_signals=$((_hg_signals + 1))
  _hg_follow_agent
  [ -z "$_hg_asked" ] || return 0
  _hg_asked=$1
  true >"$_hg_state/stop"
  if ! _hg_agent_running; then
    # An agent that has only just started is about to register. If it does not, it has no patch.
    _hg_unpatched=$(_hg_trainers)
    for _hg_pid in $(_hg_descendants); do
      ! _hg_has "$_hg_pid" environ TORCHELASTIC_RUN_ID= || _hg_workers=yes
    done
    [ -z "$_hg_unpatched" ] || _hg_while 1 _hg_unregistered
  fi
  if _hg_agent_running; then
    _hg_unpatched=
    kill -s "$1" "$_hg_agent"
  elif [ -n "$_hg_child" ]; then
    _hg_follow_agent
    kill "$_hg_child" 2>/dev/null
  fi
}

_hg_pass_on() {
  _hg_signals=$((_hg_signals + 1))
  kill -s "$1" "$_hg_child" 2>/dev/null
}

# Terminated before any agent ran, during a `pip install` for instance.
_hg_end_idle() {
  _hg_sweep
  _hg_follow_agent
  _hg_detail="the agent had not started"
  if [ -n "${HYPERPOD_GRACEFUL_RECORD-}" ]; then
    printf '{"v": 1, "outcome": "idle", "exit": 0, "seconds": 0.0, "detail": "%s", "cause": "SIG%s"}' \
      "$_hg_detail" "$_hg_asked" 2>/dev/null >"$HYPERPOD_GRACEFUL_RECORD"
  fi
  echo "[hyperpod-graceful] outcome=idle exit=0 seconds=0.0 detail=\"$_hg_detail\""
  _hg_exit 0
}

_hg_asked='' _hg_child='' _hg_unpatched='' _hg_workers='' _hg_signals=0
trap '_hg_on_signal TERM' TERM
trap '_hg_on_signal INT' INT
for _hg_name in HUP USR1 USR2; do trap "_hg_pass_on $_hg_name" $_hg_name; done

# A shell gives a background command no standard input unless it is told to.
if { true 9<&0; } 2>/dev/null; then
  { eval "exec $_hg_env \"\$@\"" <&9 9<&- & } 9<&0
else
  eval "exec $_hg_env \"\$@\"" &
fi
_hg_child=$!
[ -z "$_hg_asked" ] || kill "$_hg_child"

# A trapped signal also ends `wait`, so wait again until a wait was undisturbed or the child is gone.
while :; do
  _hg_before=$_hg_signals
  wait "$_hg_child" 2>/dev/null
  _hg_latest=$?
  [ "$_hg_latest" -eq 127 ] && [ -n "${_hg_status-}" ] || _hg_status=$_hg_latest
  [ "$_hg_before" -ne "$_hg_signals" ] || break
done

# A parent that was in charge has said and recorded how the command ended.
if { read -r _hg_agent _hg_born <"$_hg_state/agent"; } 2>/dev/null &&
  [ -n "${HYPERPOD_GRACEFUL_PARENT-}" ] && [ "$_hg_agent" = "$_hg_child" ]; then
  _hg_exit "$_hg_status"
fi
if [ -n "$_hg_asked" ]; then
  # The signal may have reached the scripts too, and ended them while the agent is still draining.
  while _hg_agent_running && [ ! -e "$_hg_state/result" ]; do sleep 0.05; done
fi
_hg_follow_agent
if [ -n "$_hg_unpatched" ]; then
  echo "[hyperpod-graceful] training ran without the patch, so it ends as it would without us" >&2
  kill $_hg_unpatched 2>/dev/null
  while _hg_any_running $_hg_unpatched; do sleep 0.05; done
elif [ -n "$_hg_asked" ] && [ -z "$_hg_workers" ] && _hg_unregistered; then
  case $_hg_status in 0 | 143) _hg_end_idle ;; esac
elif [ -z "$_hg_asked" ] && [ -n "${HYPERPOD_GRACEFUL_RECORD-}" ] && _hg_unregistered; then
  # With no record, the kubelet takes the log's last lines for the termination message.
  _hg_detail="the command ended before the agent started"
  case $_hg_status in
    0) echo "[hyperpod-graceful] $_hg_detail, so the pod will run it again" ;;
    *) echo "[hyperpod-graceful] outcome=failed exit=$_hg_status seconds=0.0 detail=\"$_hg_detail\"" ;;
  esac
fi
_hg_exit "$_hg_status"
