//! libcoretap.so: the library's C and Java functions. It is a target of its own, so that other builds make no copy.

extern crate coretap;
