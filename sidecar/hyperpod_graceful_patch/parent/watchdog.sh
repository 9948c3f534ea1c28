# Ends the command if the parent is killed, since ranks would otherwise train on unseen.
# Only the parent holds the other end of standard input, and it kills this script before a proper exit.
# $1 is a variable that everything below the parent inherits, and $2 a folder to remove.
trap '' HUP INT QUIT TERM PIPE USR1 USR2
while read -r _hg_line; do _hg_group=$_hg_line; done
for _hg_round in 1 2 3; do # A launcher may start a worker between our search and its own death.
  kill -9 "-$_hg_group" $(grep -lsF "$1" /proc/[0-9]*/environ | cut -d/ -f3) 2>/dev/null
done
[ -z "$2" ] || rm -rf "$2"
echo "[hyperpod-graceful] the parent was killed, so its command has been killed too" >&2
