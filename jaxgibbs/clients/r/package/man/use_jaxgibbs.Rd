\name{use_jaxgibbs}
\alias{use_jaxgibbs}
\title{Run rjags and the Packages Built on It on jaxgibbs}
\description{
  After this call, every new \pkg{rjags} model is sampled by jaxgibbs. That includes the models of \pkg{jagsUI},
  \pkg{R2jags} and other packages, and those in parallel workers. Models that exist already stay with the sampler that
  made them.
}
\usage{use_jaxgibbs(on = TRUE, quiet = FALSE)}
\arguments{
  \item{on}{\code{FALSE} goes back to JAGS.}
  \item{quiet}{\code{TRUE} suppresses the message.}
}
\details{
  Version 4 of \pkg{rjags} must be installed, and so must JAGS. Without them, use \code{\link{jags.model}} from this
  package.

  Each R process starts one Python process, which ends with it. The environment variable \env{JAXGIBBS_PYTHON} overrides
  the Python that \command{jaxgibbs install-r} recorded. Starting and compiling take seconds, so small models finish later
  than in JAGS. All chains run in parallel already, so workers for chains only repeat that cost.
}
\value{The previous setting, invisibly.}
\examples{\dontrun{
jaxgibbs::use_jaxgibbs()
fit <- jagsUI::jags(data, NULL, "beta", "model.bug", n.chains = 4, n.iter = 2000)
}}
