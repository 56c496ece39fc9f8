//! Reserved address space, and the pages behind it.
