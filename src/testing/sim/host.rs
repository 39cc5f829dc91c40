//! A simulated computer, which runs one process and keeps its files in one directory.

use std::path::PathBuf;

use super::file_system::{Directory, InodeData};
use super::world;

/// The id of a simulated computer. Host N runs node N.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SimHost(pub u16);

impl SimHost {
    /// The host on which the test itself and its clients run.
    pub const TEST: Self = Self(0);

    /// Returns the host name that other hosts connect to.
    pub fn name(self) -> String {
        format!("host-{}", self.0)
    }

    /// Returns the host that has this name. It is the inverse of [`Self::name`].
    pub fn named(name: &str) -> Option<Self> {
        name.strip_prefix("host-")?.parse().ok().map(Self)
    }

    pub fn dir(self) -> PathBuf {
        format!("/{}", self.name()).into()
    }

    /// Returns whether the test currently lets this host's writes and syncs fail.
    pub fn has_faulty_disk(self) -> bool {
        world(|world| world.faulty_host == self)
    }

    /// Returns whether the test has ever corrupted, removed or rolled back some of this host's files. [`Self::wipe`]
    /// does not count.
    pub fn has_damaged_files(self) -> bool {
        world(|world| world.damaged_hosts.contains(&self))
    }

    /// Gives the host an empty directory, in place of any that it had.
    pub fn wipe(self) {
        world(|world| {
            world
                .files
                .create(&self.dir(), InodeData::Directory(Directory::default()))
        })
        .unwrap();
    }

    /// Kills the host's process without closing its connections, and discards some of its unsynced writes.
    pub fn cut_power(self) {
        world(|world| {
            world.network.power_off(self);
            world.files.cut_power_under(&self.dir(), &mut world.random);
        });
        self.kill();
    }

    /// Lets the host send and receive again. It does not start a process.
    pub fn restore_power(self) {
        world(|world| {
            world.network.power_on(self);
            world.retransmit();
        });
    }
}
