"""JAGS's modules, which scripts load and list. Here everything is built in, so loading one changes nothing."""

STANDARD = ("basemod", "bugs", "dic", "glm", "lecuyer", "mix", "msm", "wiener")  # all but the last come with JAGS
LOADED_AT_START = STANDARD[:2]
JAGS_VERSION = (4, 3, 1)  # whose commands and files are followed; clients ask for it
