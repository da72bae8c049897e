# The guest's half of the e2b back end, in POSIX shell because an image need not have Python.
# envd forgets a command's output when its stream ends, and limits nothing, so both are done here, in $state.
groups=/sys/fs/cgroup/k3rl text=$K3RL_TEXT
unset K3RL_SCRIPT K3RL_TEXT

# Sets $room: the bytes that files may still take, which is negative beyond the limit.
measure() {
  read -r floor < $state/floor
  room=$(($(stat -f -c '%f * %S' /) - floor))
}

# MEMORY PROCESSES DISK. Prints the working directory.
set_up() {
  set -e
  for program in base64 cat flock mkdir mkfifo rm rmdir setsid sleep stat touch; do
    command -v $program > /dev/null || { echo "it lacks $program" >&2; exit 1; }
  done
  echo '+memory +pids' > ${groups%/*}/cgroup.subtree_control
  mkdir -p $state $groups
  [ -e $groups/cgroup.kill ] || { echo 'it lacks cgroup.kill' >&2; exit 1; }
  echo +pids > $groups/cgroup.subtree_control
  echo "$1" > $groups/memory.max
  echo "$2" > $groups/pids.max
  [ ! -e $groups/memory.swap.max ] || echo 0 > $groups/memory.swap.max
  echo $(($(stat -f -c '%f * %S' /) - $3)) > $state/floor
  : > $state/kept
  case $PWD in / | "$HOME") echo /work ;; *) echo "$PWD" ;; esac
}

# Prints the mode and size of the file $text, the blocks of its file system, and the room.
inspect() {
  export LC_ALL=C
  stat -L -c '0x%f %s' "$text" && stat -f -c %b "$text" && measure && echo $room
}

prepare() {
  export LC_ALL=C
  { [ -d "${text%/*}/" ] || mkdir -p "${text%/*}"; } && touch "$text" && inspect
}

# NAME CWD CENTISECONDS OUTPUT_BLOCKS FILE_BLOCKS STDIN. The first call with a name runs the command $text,
# holding a lock that the others wait for. Each prints "stdout,stderr,exit code,timed out,truncated,".
run() {
  name=$1 job=$state/$1 group=$groups/$1 cwd=$2 left=$3 output=$4 file=$5 stdin=$6
  exec 9> $job
  flock 9 || exit
  if [ ! -e $job-started ]; then
    supervise
  elif [ ! -e $job.out ]; then
    echo 'It has run, but its result is no longer kept.' >&2
    exit 1
  elif [ ! -s $job.result ]; then # the command killed its supervisor
    end
    finish 137 0
  elif [ "$stdin" ]; then
    rm -f "$stdin"
  fi
  exec 9>&-
  for stream in $job.out $job.err; do
    [ ! -s $stream ] || base64 $stream || exit
    echo ,
  done
  read -r result < $job.result && echo "$result"
}

end() { echo 1 > $group/cgroup.kill; }

supervise() {
  tidy
  { [ -p $job.1 ] || mkfifo $job.1 $job.2; } && mkdir -p $group && : > $job.out && : > $job-started || exit
  collect $job.1 $job.out &
  out=$!
  collect $job.2 $job.err &
  err=$!
  exec 3> $job.1 4> $job.2 # held open, so that a collector ends only at the output limit
  measure
  before=$room
  read -r _ refused < $groups/pids.events
  watch &
  watcher=$!
  (
    exec < "${stdin:-/dev/null}" >&3 2>&4 3>&- 4>&- 9>&-
    echo 0 > $group/cgroup.procs && ulimit -f "$file" && { [ -d "$cwd" ] || mkdir -p "$cwd"; } && cd "$cwd" &&
      unset OLDPWD && exec setsid /bin/sh -c -- "$text"
  )
  code=$? truncated=0
  kill $watcher
  for collector in $out $err; do # one that sleeps has emptied its pipe
    while collecting $collector && { [ "$status" = R ] || [ "$status" = D ]; }; do :; done
    collecting $collector || { truncated=1 && end; }
  done
  # Linux counts a refused fork in the command's group, or since 6.11 in the group that has the limit.
  read -r _ since < $groups/pids.events
  if met_process_limit $group || [ "$since" != "$refused" ]; then end; fi
  read -r _ populated < $group/cgroup.events
  if [ "$populated" = 1 ]; then # what background processes write from now on is dropped
    exec 5< $job.1 6< $job.2
    cat <&5 > /dev/null 2>&1 3>&- 4>&- 6<&- 9>&- &
    cat <&6 > /dev/null 2>&1 3>&- 4>&- 5<&- 9>&- &
  fi
  kill -9 $out $err
  if overfull; then
    end
    echo "The sandbox's files exceed its disk limit." >> $job.err
    code=137
  fi
  finish $code $truncated
}

collect() {
  trap '' XFSZ
  ulimit -f "$output"
  exec cat < "$1" > "$2" 2> /dev/null 9>&-
}

collecting() { read -r _ _ status _ < "/proc/$1/stat" && [ "$status" != Z ]; }

met_process_limit() { read -r _ count < "$1/pids.events" && [ "$count" != 0 ]; }

# Beyond the limit, a command may still run if it adds next to nothing, so that it can delete files.
overfull() { measure && [ $room -lt 0 ] && [ $room -lt $((before - 65536)) ]; }

# A long gap between ticks is charged as 0.3 s, so a clock that jumps after a pause costs the command little.
watch() {
  exec > /dev/null 2>&1 3>&- 4>&- 9>&-
  last= ticks=0
  while collecting $out && collecting $err; do
    read -r now _ < /proc/uptime
    now=$((${now%.*} * 100 + 1${now#*.}))
    passed=$((now - ${last:-$now})) last=$now ticks=$((ticks + 1))
    left=$((left - (passed < 30 ? passed : 30)))
    [ $left -gt 0 ] || { : > $job.late && break; }
    [ $((ticks % 5)) != 0 ] || ! overfull || break
    sleep 0.1
  done
  while end && [ -e /proc/$$ ]; do sleep 0.1; done # again, since the command may not have joined its group yet
}

# CODE TRUNCATED. The latest 16 results are kept, and the mark of every command that has started.
finish() {
  [ -e $job.late ] && late=1 || late=0
  echo "$1,$late,$2," > $job.result
  read -r kept < $state/kept
  set -- $kept $name
  stale=
  if [ $# -gt 16 ]; then stale="$state/$1.*" && shift; fi
  echo "$@" > $state/kept
  rm -f $job.1 $job.2 $stdin $stale
}

# What a finished command left running is ended if it has met the process limit, as a fork bomb would.
tidy() {
  for old in $groups/*/; do
    old=${old%/}
    [ -d "$old" ] && [ ! -p "$state/${old##*/}.1" ] || continue
    read -r _ populated < "$old/cgroup.events"
    if [ "$populated" = 0 ]; then rmdir "$old"; elif met_process_limit "$old"; then echo 1 > "$old/cgroup.kill"; fi
  done
}
