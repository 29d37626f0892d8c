"""Ray proxies of the protocols in `core`. Nothing else imports Ray."""
