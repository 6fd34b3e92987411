//! What `compare` gives besides its table: geometric means and a page.

mod page;

mod ratios;
mod setup;

pub use self::page::Page;
pub use self::ratios::Ratios;
