//! What the engines on one device hold, and what each should.
