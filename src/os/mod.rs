//! The operating system, behind small functions whose errors name the path.

pub mod child;
pub mod clock;
pub mod files;
pub mod lock;
pub mod log;
pub mod procfs;
pub mod socket;
pub mod spawn;
pub mod user;
