{{- define "vmfork.labels" -}}
app.kubernetes.io/name: vmfork
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}
