#!/bin/sh
# Retrain every night on the latest data. FOLDER/current is always the last good run. In a crontab:
#   0 3 * * * /project/examples/nightly.sh /models/ratings /project/.venv/bin/python /project/train_autoencoder.py --train_data /data/ratings.csv
#
# Each night starts from the last good weights, and adds rows for new ids. It validates only on rows that those
# weights have not learnt from.
set -eu
command -v flock >/dev/null || { echo "nightly.sh needs flock, from util-linux, on the PATH" >&2; exit 2; }
mkdir -p "$1"
cd "$1"
shift

exec 9>.nightly.lock
flock -n 9 || { echo "last night's run is still going" >&2; exit 4; }

tonight=${NIGHT:-$(date +%F)}  # a second start on the same day resumes
if [ -e current/best.pt ]; then
    set -- "$@" --init_from current/best.pt
fi
"$@" --output_dir "$tonight" --silent

ln -sfn "$tonight" .current  # then renamed, so that there is no moment without a current one
mv -T .current current
