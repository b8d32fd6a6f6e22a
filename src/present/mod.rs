//! Results for people: tables, HTML and the live dashboard.
