#!/usr/bin/env bash
# Records the databases that the tests of `requant serve` open. Run it from the repository's root, with
# the build whose state is to be kept readable:
#
#   cmd/requant/testdata/record-databases.sh PATH/TO/requant
#
# serve.db.gz       the jobs that this build leaves: passed, stopped, failed and cancelled
# serve.json.gz     what this build's `jobs --json` and `status --json` print for them
# serve-0.3.db.gz   the same rows in the tables of Temporal 1.23, as a build on that server would hold them
#
# The jobs run under /tmp/requant-fixture and a host name of their own, so the files say nothing of the
# machine. The server's key is not in its database. It needs root (for unshare), Go, sqlite3 and jq.
set -euo pipefail

if [[ ${1:-} != --unshared ]]; then
	exec unshare --uts "$0" --unshared "$(realpath "$1")"
fi
hostname host
program=$2 root=$PWD fixtures=$PWD/cmd/requant/testdata dir=/tmp/requant-fixture
mkdir "$dir"
server=
trap '[[ -z $server ]] || kill "$server"; rm -r "$dir"' EXIT
cd "$dir"
cp -r "$root/testdata/tiny-llama-fp8" source

environment=(env -i HOME="$dir" REQUANT_HOME="$dir/state" HF_HUB_OFFLINE=1 AWS_EC2_METADATA_DISABLED=true)
requant() { "${environment[@]}" "$program" "$@"; }
exits() {
	local status=0
	requant "${@:2}" >/dev/null || status=$?
	[[ $status == "$1" ]]
}

"${environment[@]}" "$program" serve --json --listen 127.0.0.1:0 >ready.json 2>serve.log &
server=$!
until [[ -s ready.json ]]; do
	kill -0 "$server"
	sleep 0.2
done
brief=(--samples 1 --seq-len 32)
exits 0 convert source passed --to nf4 "${brief[@]}"
exits 0 convert source passed --to bf16 --validate weights --overwrite
exits 0 validate source passed "${brief[@]}"
exits 3 convert source stopped --to nf4 --max-kl 0 "${brief[@]}"
exits 1 convert absent failed --to nf4
# No worker has a GPU, so this job waits until it is cancelled.
exits 0 cancel "$(requant convert source cancelled --to nf4 --device cuda --detach "${brief[@]}")"
until requant jobs --json | jq -e 'all(.state != "running")' >/dev/null; do sleep 0.2; done
requant jobs --json >jobs.json
for id in $(jq -r '.[].id' jobs.json | sort -u); do requant status "$id" --json; done >statuses.json
jq -cn --slurpfile jobs jobs.json --slurpfile statuses statuses.json '{jobs: $jobs[0], statuses: $statuses}' |
	gzip -9n >"$fixtures/serve.json.gz"
kill "$server"
wait "$server"
server=

sqlite3 state/server-v1/temporal.db "VACUUM INTO 'serve.db'" "ATTACH 'serve.db' AS copy" 'PRAGMA copy.journal_mode = wal' >/dev/null
gzip -9nc serve.db >"$fixtures/serve.db.gz"

schemas=$(go mod download -json go.temporal.io/server@v1.23.1 | jq -r .Dir)/schema/sqlite/v3
cat "$schemas/temporal/schema.sql" "$schemas/visibility/schema.sql" | sqlite3 old.db
copies=$(sqlite3 old.db "
	SELECT format('REPLACE INTO main.%s (%s) SELECT %s FROM new.%s;', t.name, group_concat(c.name), group_concat(c.name), t.name)
	FROM pragma_table_list AS t, pragma_table_info(t.name) AS c WHERE t.type = 'table' AND t.name NOT LIKE 'sqlite_%' GROUP BY t.name")
sqlite3 old.db 'PRAGMA trusted_schema = on' "ATTACH 'serve.db' AS new" "$copies" 'PRAGMA user_version = 3' 'PRAGMA main.journal_mode = wal' >/dev/null
gzip -9nc old.db >"$fixtures/serve-0.3.db.gz"
