\name{jags.model}
\alias{jags.model}
\alias{adapt}
\alias{update}
\alias{update.jaxgibbs}
\alias{list.samplers}
\alias{load.module}
\title{Make and Advance a Model}
\description{
  These functions take the arguments of their namesakes in \pkg{rjags}, and need neither that package nor JAGS.
  \code{load.module} is there for existing scripts: jaxgibbs needs no modules.
}
\usage{
jags.model(file, data = NULL, inits, n.chains = 1, n.adapt = 1000, quiet = FALSE, ...)
adapt(object, n.iter, end.adaptation = FALSE, ...)
\method{update}{jaxgibbs}(object, n.iter = 1, by = 0,
  progress.bar = getOption("jags.pb", "text"), ...)
list.samplers(object)
load.module(name, ...)
}
\arguments{
  \item{file}{A path or a connection with the model's text.}
  \item{data}{A named list or an environment.}
  \item{inits}{A named list, a list with one for each chain, or a function that gives one and may take \code{chain}.
    Unless every chain has \code{.RNG.seed} or \code{.RNG.state}, the seed comes from R's generator.}
  \item{n.chains}{The number of chains.}
  \item{n.adapt, n.iter}{Numbers of iterations.}
  \item{quiet}{\code{TRUE} prints nothing.}
  \item{object}{A model.}
  \item{progress.bar}{\code{"none"} hides the bar, which only an interactive session shows.}
  \item{name}{A module of JAGS, which is loaded only if \pkg{rjags} is.}
  \item{end.adaptation, by, ...}{Ignored, unless JAGS made the model.}
}
\details{
  Adaptation and burn-in return at once. They run as one warm-up, of at least 1,000 iterations, when draws or the state
  are first asked for.

  An interrupt or an error leaves the model as it was before the call. A model can be saved with \code{saveRDS}, and goes
  on with the same draws when it is read again.

  Errors have the class \code{jaxgibbs_error}, with the fields \code{line}, \code{node} and \code{remedy} where they apply.
  Warnings have the class \code{jaxgibbs_warning}.
}
\value{
  \code{jags.model} gives a list of functions: \code{state(internal = FALSE)}, \code{data()}, \code{model()},
  \code{iter()} and \code{nchain()}. \code{adapt} gives \code{FALSE} only if no iteration has been asked for.
  \code{list.samplers} gives the nodes of each update.
}
\seealso{\code{\link{coda.samples}}, \code{\link{use_jaxgibbs}}}
\examples{\dontrun{
code <- "model { y ~ dbin(p, 10); p ~ dbeta(1, 1) }"
model <- jags.model(textConnection(code), list(y = 3), n.chains = 4)
update(model, 1000)
summary(coda.samples(model, "p", 1000))
}}
