code <- c("model {",
          "  for (j in 1:2) { for (k in 1:3) { r[j, k] ~ dbin(p[j, k], 20); p[j, k] ~ dbeta(1, 1) } }",
          "  gap[2] <- floor(p[1, 1] * 10)",  # JAGS has no floor()
          "}")
data <- list(r = matrix(c(2L, 5L, 8L, 11L, 14L, 17L), 2))
cells <- sprintf("p[%d,%d]", 1:2, rep(1:3, each = 2))

caught <- function(expression) tryCatch(expression, condition = identity)

# The draws are independent, and their distribution is beta.
expect_posterior <- function(chains) {
  draws <- do.call(rbind, chains)[, cells]
  mean <- (c(data$r) + 1) / 22
  stopifnot(abs(colMeans(draws) - mean) < 4.5 * sqrt(mean * (1 - mean) / 23 / nrow(draws)), !anyDuplicated(draws))
}
