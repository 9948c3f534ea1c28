# Sourced by our scripts, in whatever POSIX shell the training image has.
# Every name starts with _hg_, because a plain one could be a variable of the user's.

# Sets _hg_start if process $1 is running.
_hg_running() {
  { read -r _hg_line <"/proc/$1/stat"; } 2>/dev/null || return 1
  set -- ${_hg_line##*) }
  [ "$1" != Z ] && _hg_start=${20}
}

_hg_any_running() {
  for _hg_pid; do _hg_running "$_hg_pid" && return; done
  return 1
}

# Sets _hg_agent if a patched agent has registered and is still running.
_hg_agent_running() {
  { read -r _hg_agent _hg_born <"$HYPERPOD_GRACEFUL_STATE/agent"; } 2>/dev/null &&
    _hg_running "$_hg_agent" && [ "$_hg_start" = "$_hg_born" ]
}

# Waits while the command $2... succeeds, for at most $1 seconds.
_hg_while() {
  read -r _hg_now _hg_line </proc/uptime
  _hg_end=$((${_hg_now%.*}${_hg_now#*.} + $1 * 100))
  shift
  while "$@"; do
    read -r _hg_now _hg_line </proc/uptime
    [ "${_hg_now%.*}${_hg_now#*.}" -lt "$_hg_end" ] || return 1
    sleep 0.01
  done
}

_hg_add_patch_to_pythonpath() {
  case ${PYTHONPATH-} in
    "$_hg_patch/boot" | "$_hg_patch/boot":*) ;;
    *) export PYTHONPATH="$_hg_patch/boot:${PYTHONPATH:-${_hg_patch%/*}/recorded-pythonpath}" ;;
  esac
}

# dash drops variables with names such as a.b or a-b, which Kubernetes allows. This sets _hg_env to
# the quoted words of an `env` command that brings them back, or to nothing.
_hg_find_dropped_variables() {
  _hg_env=
  [ -z "${BASH_VERSION-}" ] || return 0
  _hg_env=$(LC_ALL=C sed -zn "/^[A-Za-z_][A-Za-z0-9_]*=/d; /=/!d; s/'/'\\\\''/g; s/^/'/; s/\$/' /p" \
    "/proc/$$/environ" 2>/dev/null)
  _hg_env=${_hg_env:+env -- $_hg_env}
}

# For a stand-in on PATH: puts the patch back, and becomes the real program of the name in $0.
_hg_exec_real() {
  _hg_add_patch_to_pythonpath
  _hg_find_dropped_variables
  _hg_rest=$PATH:
  while [ -n "$_hg_rest" ]; do
    _hg_real=${_hg_rest%%:*} _hg_rest=${_hg_rest#*:}
    _hg_real=${_hg_real:-.}/${0##*/}
    if [ -f "$_hg_real" ] && [ -x "$_hg_real" ] && [ ! "$_hg_real" -ef "$0" ]; then
      eval "exec $_hg_env \"\$_hg_real\" \"\$@\""
    fi
  done
  echo "${0##*/}: not found" >&2
  exit 127
}
