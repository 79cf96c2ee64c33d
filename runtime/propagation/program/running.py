from cumulantnet.runtime.propagation.program import Env, Program

Values, fed, run = Env, Program.bind, Program.run
