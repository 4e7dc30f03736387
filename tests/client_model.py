"""The model on which the clients are tested: a normal mean, with a data block, a matrix and an array with a hole."""

CODE = """
data { n <- length(y) }
model {
  for (i in 1:n) { y[i] ~ dnorm(mu, 1) }
  mu ~ dnorm(0, 1.0E-6)
  for (j in 1:2) { for (k in 1:3) { A[j, k] <- mu + 10 * j + k } }
  gap[2] <- mu
}"""
