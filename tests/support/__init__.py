"""What the tests share: tiny models, plain references, fakes and mock servers."""
