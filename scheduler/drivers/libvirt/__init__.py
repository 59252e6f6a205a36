"""Guests on libvirt and QEMU. Nothing is imported here, so that the settings can be read without libvirt."""
