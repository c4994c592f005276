"""Long, rough tests on real filesystems: NFS, power cuts and live backups."""
