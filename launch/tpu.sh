#!/usr/bin/env bash
# Runs bison-jax on a Cloud TPU VM or pod slice. See launch/README.md.
# Commands for the VM stand in single quotes, since it is the VM that must expand them.
# shellcheck disable=SC2016
set -euo pipefail

usage() {
  cat <<'END'
usage: tpu.sh run    OPTIONS -- train|reproduce|check ARGUMENTS...
       tpu.sh log    --name NAME --zone ZONE
       tpu.sh delete --name NAME --zone ZONE [--copy-to DIR]

run waits in the queue for a machine, installs, checks it, starts or resumes the command, follows
its log, and deletes the machine once the results are safe. The same command again reattaches.

  --name NAME, --zone ZONE, --project PROJECT
  --source WHERE    a wheel on this computer, or a URL for pip such as git+https://...
  --workdir PATH    gs://BUCKET/PATH; without it the results stay on the machine until copied
  --type TYPE       default: v5litepod-4
  --runtime NAME    default: by type
  --spot            a preemptible machine, recreated when it is lost; needs --workdir
  --upload FILE     copied to the folder that the command runs in; may be repeated
  --copy-to DIR     where results that are on the machine alone go (./NAME)
  --keep            do not delete the machine at the end
  --no-check        do not run `bison-jax check` first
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
queue() { cloud compute tpus queued-resources "$@" --zone="$zone" ${project:+"--project=$project"}; }
# Without keep-alives, a connection that is quiet while the run compiles is dropped.
on() { tpu ssh "$name" --worker="$1" --ssh-flag=-oServerAliveInterval=30 --command="$2"; }

# Each prints nothing if there is no such machine or request, and fails if gcloud cannot tell.
state() {
  local now
  now=$(tpu list --filter="name~/$name\$" --format='value(state,health)') || return
  # Maintenance shows only in the health.
  [[ $now == READY*UNHEALTHY_MAINTENANCE ]] && now=MAINTENANCE
  printf %s "${now%%[[:space:]]*}"
}
request_state() { queue list --filter="name~/$name\$" --format='value(state.state)'; }

worker_count() {
  local addresses
  addresses=$(tpu describe "$name" --format='value(networkEndpoints[].ipAddress)') || return
  addresses=${addresses//[^;]/}
  printf %s "$((${#addresses} + 1))"
}

# Runs at every exit, also after Ctrl-C or an error.
warn_if_billed() {
  [[ $may_exist && ! $dry_run ]] || return 0
  local place=(--zone "$zone" ${project:+--project "$project"})
  say "$name, or the request for it, may still be there, and billed. To delete it safely:"
  say "  $(quoted "$0" delete --name "$name" "${place[@]}")"
  say "Or at once, with all that is on it:"
  say "  $(quoted gcloud compute tpus queued-resources delete "$name" --force "${place[@]}")"
}

# gcloud copies to several workers only with a key that ssh-agent holds.
require_agent() {
  local key=~/.ssh/google_compute_engine
  [[ -f $key.pub ]] || refuse "A pod needs an SSH key. Run: ssh-keygen -t rsa -f $key"
  [[ $(ssh-add -L 2> /dev/null) == *"$(cut -d ' ' -f 2 "$key.pub")"* ]] ||
    refuse "A pod needs the key in ssh-agent. Run: eval \"\$(ssh-agent)\"; ssh-add $key"
}

# Ends the script, unless the reason is one that waiting cures.
explain_refusal() {
  say "$1"
  case $1 in
    *[Qq]uota*)
      fail "The project lacks quota for $type in $zone, and waiting will not help. Ask for more," \
        "or delete old requests, which count too: gcloud compute tpus queued-resources list"
      ;;
    *capacity*) say "$zone has no capacity for $type now. Trying again." ;;
    *) fail "Cannot create $name." ;;
  esac
}

request() {
  local answer
  may_exist=1
  answer=$(queue create "$name" --node-id="$name" --accelerator-type="$type" \
    --runtime-version="$runtime" ${spot:+--spot} 2>&1) && return
  [[ $(request_state || echo unknown) ]] || may_exist=
  explain_refusal "$answer"
}

create() {
  local now asked told='' failures=0 reason
  while true; do
    if ! { now=$(state) && asked=$(request_state); }; then
      # Once there is something to lose, a connection that is down is waited for.
      [[ $may_exist && $((++failures)) -lt 240 ]] || fail "gcloud cannot list the machines."
      sleep "$pause"
      continue
    fi
    failures=0
    [[ $now$asked ]] && may_exist=1
    case $now/$asked in
      READY/ | READY/ACTIVE) return ;;
      /) request && [[ $dry_run ]] && return ;;
      /FAILED)
        reason=$(queue describe "$name" --format='value(state.failedData.error.message)') || true
        remove || true
        explain_refusal "$reason"
        ;;
      /SUSPENDED) remove || true ;;
      PREEMPTED/* | TERMINATED/*)
        [[ $workdir ]] || fail "$name is $now, and may hold the only results. It is left alone."
        remove || true
        ;;
      STOPPED/*) tpu start "$name" || fail "Cannot start $name." ;;
      /WAITING_FOR_RESOURCES)
        [[ $told ]] || say "The request is in the queue, until $zone has capacity for $type."
        told=1
        ;;
    esac
    sleep "$pause"
  done
}

# A machine that came from a request goes only with it, and an old request still takes quota.
remove() {
  local asked=ACTIVE
  [[ $dry_run ]] || asked=$(request_state) || return
  if [[ $asked ]]; then
    queue delete "$name" --force --quiet || return
  else
    tpu delete "$name" --quiet || return
  fi
  may_exist=
}

install() {
  local requirement="bison_jax[tpu] @ $source" version=$source file
  on all 'mkdir -p bison/work' || return
  for file in ${uploads[@]+"${uploads[@]}"}; do
    tpu scp "$file" "$name:bison/work/" --worker=all || return
  done
  if [[ -f $source ]]; then
    tpu scp "$source" "$name:bison/" --worker=all || return
    requirement="./$(basename "$source")[tpu]" version=$(cksum < "$source")
  fi
  # TPU VMs come with an old Python, so uv brings a newer one. Our own code is always installed
  # anew, since a wheel of one name or a branch may have changed.
  on all "cd bison && if flock --nonblock lock true; then
    { test -e installed || { python3 -m pip install --quiet --user uv &&
      python3 -m uv venv --quiet --clear --python 3.12 env; }; } &&
    python3 -m uv pip install --quiet --python env --reinstall-package bison_jax \
      $(quoted "$requirement") && printf %s $(quoted "$version") > installed
  elif test \"\$(cat installed)\" != $(quoted "$version"); then
    echo 'A run with another --source is under way on this machine.' >&2; exit 1
  fi"
}

start() {
  local workers program=(env BISON_EXPECT_PLATFORM=tpu) words job
  workers=$(worker_count) || return
  ((workers > 1)) && program+=(BISON_HOSTS=auto)
  program+=(../env/bin/bison-jax)
  words=$(quoted "${program[@]}" "${command[@]}")
  job=$words
  if [[ ${command[0]} != check ]]; then
    words+=" $(quoted --workdir="${workdir:-../results}")" job=$words
    [[ $no_check ]] || job="$(quoted "${program[@]}" check) && $job"
  fi
  job="cd work && $job; echo \$? > ../status.new; mv ../status.new ../status"
  # The lock is held for as long as the job lives, so a second `run` only reattaches.
  on all "cd bison && if flock --nonblock lock true; then
    rm -f status; printf %s $(quoted "$words") > command;
    exec 9> lock; flock 9; setsid nohup sh -c $(quoted "$job") >> log 2>&1 < /dev/null &
  elif test \"\$(cat command)\" != $(quoted "$words"); then
    echo 'Another command is running on this machine.' >&2; exit 1
  fi"
}

# JAX's first host, which logs and writes the results, may be any of gcloud's workers.
follow() {
  on all 'cd bison && { flock lock sleep 1 & tail --pid=$! -n 40 -F log; }'
}

# Prints the worst of the workers' exit statuses, or "lost" if the machine was taken away, or
# "maintenance" if it will be back.
wait_for_job() {
  local ask='cd bison && if flock -n lock true; then cat status || echo 137; else echo busy; fi'
  local status now
  while true; do
    follow >&2 || true
    if status=$(on all "$ask") && [[ $status != *busy* ]]; then
      status=$(sort -n <<< "$status" | tail -n 1)
      [[ $dry_run ]] && status=0
      # Preemption and maintenance first send SIGTERM, on which the run saves and exits with 143.
      [[ $status == 143 || ($status != 0 && $spot) ]] && sleep "$((6 * pause))"
    else
      status=
    fi
    if [[ $status != 0 ]] && now=$(state) && [[ $now != READY ]]; then
      status=lost
      [[ $now == MAINTENANCE ]] && status=maintenance
    fi
    [[ $status ]] && break
    sleep "$pause"
  done
  printf '%s' "$status"
}

run() {
  local status tries=0
  while true; do
    create
    if install && start; then
      status=$(wait_for_job) tries=0
    elif ((++tries < 4)); then
      say "Trying again, in case the connection was dropped."
      sleep "$pause"
      continue
    else
      fail "Cannot install or start on $name."
    fi
    if [[ $status == maintenance ]]; then
      say "$name is under maintenance. The run goes on when it is back."
      continue
    fi
    [[ $status == lost && $workdir ]] || break
    say "$name was taken away. The run goes on from $workdir on a new machine."
  done
  [[ $status == 0 ]] || fail "The run ended with: $status. $name is left as it is."
  [[ $keep ]] || delete
}

delete() {
  local now=READY workers worker holds holders=()
  local ask='if test -e bison/lock && ! flock -n bison/lock true; then echo running
    elif test -e bison/results; then echo here; else echo nothing; fi'
  may_exist=1
  [[ $dry_run ]] || now=$(state) || fail "gcloud cannot list the machines."
  if [[ ! $now && ! $(request_state || echo unknown) ]]; then
    may_exist=
    say "There is no machine $name."
    return
  fi
  # A preempted machine's disk is gone already, and a new one's is empty. Others are asked.
  if [[ $now && $now != PREEMPTED && $now != CREATING ]]; then
    workers=$(worker_count) || fail "Cannot see what $name holds, so it is not deleted."
    for ((worker = 0; worker < workers; worker++)); do
      holds=$(on "$worker" "$ask") || fail "Cannot see what $name holds, so it is not deleted."
      [[ $holds == running ]] && fail "A run is under way on $name, so it is not deleted."
      [[ $holds == here || ($dry_run && ! $workdir) ]] && holders+=("$worker")
    done
  fi
  for worker in ${holders[@]+"${holders[@]}"}; do
    if ((${#holders[@]} > 1)); then
      copy_results "$worker" "${copy_to:-$name}/worker-$worker"
    else
      copy_results "$worker" "${copy_to:-$name}"
    fi
  done
  remove || fail "Cannot delete $name."
}

copy_results() {
  local worker=$1 folder=$2 expected
  [[ -e $folder/results ]] && fail "$folder/results exists. Give another --copy-to; $name is kept."
  [[ $dry_run ]] || mkdir -p "$folder"
  expected=$(on "$worker" 'cd bison && find results -type f -exec cksum {} + | LC_ALL=C sort') ||
    fail "Cannot list the results, so $name is not deleted."
  tpu scp --recurse "$name:bison/results" "$folder/" --worker="$worker" ||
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
spot='' keep='' dry_run='' no_check='' may_exist='' uploads=() command=() pause=${BISON_LAUNCH_PAUSE:-15}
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
    --no-check) no_check=1 ;;
    --dry-run) dry_run=1 ;;
    --) command=("${@:2}"); break ;;
    *) refuse "Unknown option $1. See --help." ;;
  esac
  shift
done
[[ $name =~ ^[a-z][a-z0-9-]*$ && $zone ]] || refuse "Give --zone, and a --name of a-z, 0-9 and -."
exec 3>&1
trap warn_if_billed EXIT

case $action in
  log) may_exist=1 && follow ;;
  delete) delete ;;
  run)
    [[ ${command[0]:-} =~ ^(train|reproduce|check)$ ]] ||
      refuse "End with -- train ..., -- reproduce ... or -- check."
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
    # Up to 8 cores or chips, a slice has one worker.
    [[ $dry_run || $type =~ -[1-8]$ ]] || require_agent
    run
    ;;
esac
