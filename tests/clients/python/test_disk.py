"""A volume's calls, and their exceptions."""

import os
from concurrent.futures import ThreadPoolExecutor

import rocewell

from .case import MIB, Case


class Blocks(Case):
    def urls(self):
        tcp, direct = self.disk_url.replace("rdma", "tcp"), f"direct://{self.ip}:4430/db"
        return {self.disk_url: "rdma", tcp: "tcp", direct: "rdma"}

    def test_each_protocol_works_through_a_restart(self):
        disks = [self.enterContext(rocewell.Disk(url)) for url in self.urls()]
        self.assertEqual([disk.transport for disk in disks], list(self.urls().values()))
        data = os.urandom(5 * MIB)
        for place, disk in enumerate(disks):
            self.assertEqual((disk.size, disk.read_only, disk.reconnections), (64 * MIB, False, 0))
            disk.write_at(data, place * len(data))
            disk.flush()
        self.restart()
        for place, disk in enumerate(disks):
            self.assertTrue(disk.read_at(len(data), place * len(data)) == data)
            self.assertGreater(disk.reconnections, 0)

    def test_threads_take_turns(self):
        def exchange(place):
            data = os.urandom(65536)
            disk.write_at(data, place * len(data))
            return disk.read_at(len(data), place * len(data)) == data

        with rocewell.Disk(self.disk_url) as disk, ThreadPoolExecutor(8) as pool:
            self.assertEqual(list(pool.map(exchange, range(64))), [True] * 64)

    def test_errors_are_ordinary_exceptions(self):
        self.assertRaises(FileNotFoundError, rocewell.Disk, self.disk_url + "-missing")
        self.assertRaisesRegex(ValueError, "secret", rocewell.Disk, self.disk_url, secret="nonsense")
        with rocewell.Disk(self.disk_url) as disk:
            self.assertRaisesRegex(ValueError, "whole blocks", disk.write_at, bytes(disk.block_size + 1), 0)
            self.assertRaises(ValueError, disk.read_at, disk.block_size, disk.size)
        self.assertRaisesRegex(ValueError, "closed", disk.flush)

    def test_without_reconnection_a_restart_is_an_error(self):
        disk = rocewell.Disk(self.disk_url.replace("rdma", "tcp"), reconnect=0)
        self.restart()
        self.assertRaises(ConnectionError, disk.read_at, 4096, 0)
