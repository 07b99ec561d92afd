//! A value means the same in every column type and database.
