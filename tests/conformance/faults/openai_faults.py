from isoeval_openai.servers import ServerLanguages


class AnswersBackwards(ServerLanguages):
    def open(self, source, device):
        generate = (server := super().open(source, device)).generate
        server.generate = lambda *args: generate(*args)[::-1]
        return server
