#!/bin/sh
# Installs or updates the agent of this bundle, and starts it. Run it as root on the device.
# pip's own variables apply: PIP_NO_INDEX=1 and PIP_FIND_LINKS=FOLDER install without a network.
set -eu
cd "$(dirname "$0")"
name=$(basename baygo-*.service .service)
program=/opt/baygo/$name
settings=/etc/baygo/$name

id baygo >/dev/null 2>&1 || useradd --system --user-group --no-create-home --shell /usr/sbin/nologin baygo

umask 022
python3 -m venv "$program"
[ ! -f install-torch.sh ] || sh install-torch.sh "$program/bin/python"
# Wheels only: compiling gRPC on a small device takes hours, or all its memory.
"$program/bin/pip" install --quiet --only-binary :all: --requirement requirements.txt
[ ! -f job-requirements.txt ] || "$program/bin/pip" install --quiet --prefer-binary -r requirements.txt -r job-requirements.txt
rm -rf "$program/job"
[ ! -d job ] || { cp -R job "$program/job" && chmod -R a+rX "$program/job"; }

install -d -m 755 /etc/baygo
install -d -m 750 -g baygo "$settings" "$settings/credentials"
find settings -maxdepth 1 -type f -exec install -m 640 -g baygo -t "$settings" {} +
[ ! -d settings/credentials ] || install -m 640 -g baygo -t "$settings/credentials" settings/credentials/*
install -m 644 "$name.service" /etc/systemd/system/

systemctl daemon-reload
systemctl enable "$name"
systemctl restart "$name"
echo "Started. Its log: journalctl --follow --unit $name"
