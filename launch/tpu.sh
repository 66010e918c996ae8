#!/usr/bin/env bash
# Runs bison-jax on a Cloud TPU VM or pod slice. See launch/README.md.
# Commands for the VM stand in single quotes, since it is the VM that must expand them.
# shellcheck disable=SC2016
set -euo pipefail

usage() {
  cat <<'END'
usage: tpu.sh run    OPTIONS -- train|reproduce ARGUMENTS...
       tpu.sh log    --name NAME --zone ZONE
       tpu.sh delete --name NAME --zone ZONE [--copy-to DIR]

run creates the machine if need be, installs, starts or resumes the command, follows its
log, and deletes the machine once the results are safe. The same command again reattaches.

  --name NAME, --zone ZONE, --project PROJECT
  --source WHERE    a wheel on this computer, or a URL for pip such as git+https://...
  --workdir PATH    gs://BUCKET/PATH; without it the results stay on the machine until copied
  --type TYPE       default: v5litepod-4
  --runtime NAME    default: by type
  --spot            a preemptible machine, recreated when it is lost; needs --workdir
  --upload FILE     copied to the folder that the command runs in; may be repeated
  --copy-to DIR     where results that are on the machine alone go (./NAME)
  --keep            do not delete the machine at the end
  --dry-run         print the gcloud commands, and run none
END
}

say() { printf '%s\n' "$*" >&2; }
refuse() { say "error: $*"; exit 2; }
fail() { say "error: $*"; exit 1; }

# Its arguments as words that any POSIX shell reads back unchanged.
quoted() {
  local word words=() quote="'\\''"
  for word in "$@"; do
    if [[ $word =~ ^[A-Za-z0-9_./:=@%+,-]+$ ]]; then
      words+=("$word")
    else
      words+=("'${word//\'/$quote}'")
    fi
  done
  printf '%s' "${words[*]}"
}

cloud() {
  if [[ $dry_run ]]; then
    printf '%s\n' "$(quoted gcloud "$@")" >&3
  else
    gcloud "$@"
  fi
}

tpu() { cloud compute tpus tpu-vm "$@" --zone="$zone" ${project:+"--project=$project"}; }
on() { tpu ssh "$name" --worker="$1" --command="$2"; }

# Nothing if there is no such machine. It fails if gcloud cannot tell.
state() { tpu list --filter="name~/$name\$" --format='value(state)'; }

create() {
  local now
  while true; do
    now=$(state) || fail "gcloud cannot list the machines."
    case $now in
      READY) return ;;
      "")
        tpu create "$name" --accelerator-type="$type" --version="$runtime" ${spot:+--spot} && return
        [[ $was_lost ]] || fail "Cannot create $name."
        ;;
      PREEMPTED | TERMINATED)
        [[ $workdir ]] || fail "$name is $now, and may hold the only results. It is left alone."
        tpu delete "$name" --quiet || true
        ;;
      STOPPED) tpu start "$name" || fail "Cannot start $name." ;;
    esac
    sleep "$pause"
  done
}

install() {
  local requirement="bison_jax[tpu] @ $source" file
  on all 'mkdir -p bison/work' || return
  for file in ${uploads[@]+"${uploads[@]}"}; do
    tpu scp "$file" "$name:bison/work/" --worker=all || return
  done
  if [[ -f $source ]]; then
    tpu scp "$source" "$name:bison/" --worker=all || return
    requirement="./$(basename "$source")[tpu]"
  fi
  # TPU VMs come with an old Python, so uv brings a newer one.
  on all "cd bison && { test -e installed || {
    python3 -m pip install --quiet --user uv &&
    python3 -m uv venv --quiet --clear --python 3.12 env &&
    python3 -m uv pip install --quiet --python env $(quoted "$requirement") &&
    touch installed; }; }"
}

start() {
  local addresses settings=(BISON_EXPECT_PLATFORM=tpu) words job
  addresses=$(tpu describe "$name" --format='value(networkEndpoints[].ipAddress)') || return
  [[ $addresses == *";"* ]] && settings+=(BISON_HOSTS=auto)
  words=$(quoted env "${settings[@]}" ../env/bin/bison-jax "${command[@]}" --workdir="${workdir:-../results}")
  job="cd work && $words; echo \$? > ../status.new; mv ../status.new ../status"
  # The lock is held for as long as the job lives, so a second `run` only reattaches.
  on all "cd bison && if flock --nonblock lock true; then
    rm -f status; printf %s $(quoted "$workdir") > workdir; printf %s $(quoted "$words") > command;
    exec 9> lock; flock 9; setsid nohup sh -c $(quoted "$job") >> log 2>&1 < /dev/null &
  elif test \"\$(cat command)\" != $(quoted "$words"); then
    echo 'Another command is running on this machine.' >&2; exit 1
  fi"
}

follow() {
  on 0 'cd bison && { flock lock sleep 1 & tail --pid=$! -n 40 -F log; }'
}

# Prints the job's exit status, or "lost" if the machine was taken away.
wait_for_job() {
  local status now
  while true; do
    follow >&2 || true
    if status=$(on 0 'cd bison && if flock -n lock true; then cat status || echo 137; fi'); then
      [[ $dry_run ]] && status=0
      # A preemption first sends SIGTERM, on which the run saves and exits with 143.
      [[ $status == 143 && $spot ]] && sleep "$((6 * pause))"
    else
      status=
    fi
    if [[ $status != 0 ]] && now=$(state) && [[ $now != READY ]]; then
      status=lost
    fi
    [[ $status ]] && break
    sleep "$pause"
  done
  printf '%s' "$status"
}

run() {
  local status
  while true; do
    create
    if install && start; then
      status=$(wait_for_job)
    elif [[ $(state) == READY ]]; then
      fail "Cannot install or start on $name. It is still there, and billed."
    else
      status=lost
    fi
    [[ $status == lost && $workdir ]] || break
    say "$name was taken away. The run goes on from $workdir on a new machine."
    was_lost=1
  done
  [[ $status == 0 ]] || fail "The run ended with: $status. $name is left as it is, and may be billed."
  [[ $keep ]] || delete
}

delete() {
  local now=READY elsewhere=$workdir
  [[ $dry_run ]] || now=$(state) || fail "gcloud cannot list the machines."
  [[ $now ]] || { say "There is no machine $name."; return; }
  # A preempted machine's disk is gone already. Any other is asked what it holds.
  if [[ $now != PREEMPTED ]]; then
    local ask='if test -e bison/lock && ! flock -n bison/lock true; then echo running
      elif test -e bison/results; then echo here; else echo nothing; fi'
    local holds
    holds=$(on 0 "$ask") || fail "Cannot see what $name holds, so it is not deleted."
    [[ $dry_run && ! $elsewhere ]] && holds=here
    [[ $holds == running ]] && fail "A run is under way on $name, so it is not deleted."
    [[ $holds == here ]] && copy_results
  fi
  tpu delete "$name" --quiet
}

copy_results() {
  local folder=${copy_to:-$name} expected
  [[ -e $folder/results ]] && fail "$folder/results exists. Give another --copy-to; $name is kept."
  [[ $dry_run ]] || mkdir -p "$folder"
  expected=$(on 0 'cd bison && find results -type f -exec cksum {} + | LC_ALL=C sort') ||
    fail "Cannot list the results, so $name is not deleted."
  tpu scp --recurse "$name:bison/results" "$folder/" --worker=0 ||
    fail "Cannot copy the results, so $name is not deleted."
  [[ $dry_run ]] && return
  [[ $(cd "$folder" && find results -type f -exec cksum {} + | LC_ALL=C sort) == "$expected" ]] ||
    fail "The copy in $folder differs from the results, so $name is not deleted."
  say "The results are in $folder/results."
}

action=${1:-}
[[ $action == -h || $action == --help ]] && { usage; exit; }
[[ $action == run || $action == log || $action == delete ]] || { usage >&2; exit 2; }
shift
name='' zone='' project='' source='' workdir='' type=v5litepod-4 runtime='' copy_to=''
spot='' keep='' dry_run='' was_lost='' uploads=() command=() pause=${BISON_LAUNCH_PAUSE:-15}
while (($#)); do
  [[ $1 == --?*=* ]] && set -- "${1%%=*}" "${1#*=}" "${@:2}"
  case $1 in
    --name | --zone | --project | --source | --workdir | --type | --runtime | --copy-to | --upload)
      (($# > 1)) || refuse "$1 needs a value."
      variable=${1#--}
      if [[ $1 == --upload ]]; then uploads+=("$2"); else printf -v "${variable//-/_}" %s "$2"; fi
      shift
      ;;
    --spot) spot=1 ;;
    --keep) keep=1 ;;
    --dry-run) dry_run=1 ;;
    --) command=("${@:2}"); break ;;
    *) refuse "Unknown option $1. See --help." ;;
  esac
  shift
done
[[ $name =~ ^[a-z][a-z0-9-]*$ && $zone ]] || refuse "Give --zone, and a --name of a-z, 0-9 and -."
exec 3>&1

case $action in
  log) follow ;;
  delete) delete ;;
  run)
    [[ ${command[0]:-} == train || ${command[0]:-} == reproduce ]] ||
      refuse "End with -- train ... or -- reproduce ..."
    for word in "${command[@]}"; do
      [[ $word == --workdir* ]] && refuse "Give --workdir before the --."
    done
    [[ -f $source || $source == *://* ]] || refuse "--source must be a wheel, or a URL for pip."
    for file in ${uploads[@]+"${uploads[@]}"}; do
      [[ -f $file ]] || refuse "There is no file $file."
    done
    [[ ! $workdir || $workdir == gs://?* ]] || refuse "--workdir must start with gs://."
    [[ $workdir || ! $spot ]] || refuse "--spot needs --workdir, or a preemption loses the run."
    case $type in
      v5litepod-*) : "${runtime:=v2-alpha-tpuv5-lite}" ;;
      v5p-*) : "${runtime:=v2-alpha-tpuv5}" ;;
      v6e-*) : "${runtime:=v2-alpha-tpuv6e}" ;;
      *) : "${runtime:=tpu-ubuntu2204-base}" ;;
    esac
    run
    ;;
esac
