# Sourced by our scripts, in whatever POSIX shell the training image has.
# Every name starts with _hg_, because a plain one could be a variable of the user's.

# Sets _hg_start if process $1 is running.
_hg_running() {
  { read -r _hg_line <"/proc/$1/stat"; } 2>/dev/null || return 1
  set -- ${_hg_line##*) }
  [ "$1" != Z ] && _hg_start=${20}
}

# Sets _hg_parent if the parent has registered, and has not finished yet.
_hg_parent_running() {
  { read -r _hg_parent _hg_born <"$HYPERPOD_GRACEFUL_STATE/parent"; } 2>/dev/null &&
    _hg_running "$_hg_parent" && [ "$_hg_start" = "$_hg_born" ]
}

# Waits for process $1 to end, for at most two seconds.
_hg_wait_for() {
  _hg_tries=0
  while _hg_running "$1" && [ $((_hg_tries += 1)) -le 100 ]; do sleep 0.02; done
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
  _hg_exec_next "$@"
}

# Becomes the next program on PATH that has the name in $0.
_hg_exec_next() {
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
