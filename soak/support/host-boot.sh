# Runs early in each boot of the emulated host, with this checkout, Node and the cache mounted at /opt.
mount /dev/vdb /srv
mkdir -p /srv/tmp /srv/torpor /var/lib/torpor /var/cache/torpor
install -d -o user /srv/user /srv/user/.cache
ln -sfn /opt/cache /srv/user/.cache/torpor
mount --bind /srv/user /home/user
chmod 1777 /srv/tmp
mount --bind /srv/tmp /tmp
mount --bind /srv/torpor /var/lib/torpor
mount --bind /opt/cache /var/cache/torpor
ln -sf /opt/node /opt/torpor/dist/cli.js /usr/local/bin/
ln -sf cli.js /usr/local/bin/torpor
load() { for name; do insmod $(find /opt/modules -name $name.ko.xz); done; }
load failover net_failover virtio_net irqbypass kvm kvm-amd loop
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0
chgrp kvm /dev/kvm
chmod 660 /dev/kvm
